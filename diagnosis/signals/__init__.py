"""Measurements on a sample that several causes share."""

"""Traces: their format and storage, the writer, the reader, import and export. Imports no engine."""

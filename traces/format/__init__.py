"""The bytes of rollouts and events: their Arrow schema, the frames that hold them, and the journal."""

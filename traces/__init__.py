"""The trace format: schema, writer, reader, importers and exporters. Knows no engine."""

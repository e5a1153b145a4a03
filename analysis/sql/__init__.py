"""DuckDB views over a pair or one trace, and the printing of a query."""

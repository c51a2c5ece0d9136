"""Tables, transactions and pagination, on SQLite and Postgres."""

# Selected when the job starts; see docs/architecture.md.
name: auto

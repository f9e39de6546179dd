"""One reader for each file format. Each gives chunks of Arrow columns."""

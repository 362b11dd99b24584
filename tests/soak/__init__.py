"""`make soak`. `churn` runs many operations in one process, and `endings` ends many processes."""

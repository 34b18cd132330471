"""What users call to compile and run: it ties the passes, the report and the executor together."""

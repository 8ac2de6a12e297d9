"""Arguments, messages and exit codes. Nothing heavy is imported until a command runs."""

"""Read prompts and their settings from the files of prompt sets and batch jobs."""

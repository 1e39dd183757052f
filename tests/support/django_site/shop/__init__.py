"""An installed app with both kinds of job. Its rows are Django's own groups."""

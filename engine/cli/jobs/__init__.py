"""What `spotfuse fit` does around a fit: folders, batches and ranks. Importing it loads torch."""

from spotfuse.cli.jobs.batch import fit_many
from spotfuse.cli.jobs.job import Job, fit_one
from spotfuse.cli.jobs.shards import launched

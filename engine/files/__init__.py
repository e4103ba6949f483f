"""Reading and writing: data.nc, fit.nc, Tapqir's files and tables."""

from spotfuse.files.atomic import atomic_write
from spotfuse.files.data_file import save
from spotfuse.files.fit_file import load_posterior, save_posterior
from spotfuse.files.loading import aoi_count, load
from spotfuse.files.tables import read_table, write_csv
from spotfuse.files.tapqir_data import write_tapqir_data

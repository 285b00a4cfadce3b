from .dataset import Dataset as Dataset
from .dataset import Split as Split
from .listing import Listing as Listing
from .listing import list_data as list_data
from .pixels import MAX_IMAGE_SIDE as MAX_IMAGE_SIDE
from .sources.named_datasets import NAMED_DATASETS as NAMED_DATASETS
from .sources.registry import describe_data_sources as describe_data_sources
from .sources.registry import find_data_source as find_data_source

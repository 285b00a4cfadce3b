from .exporter import ExportReport as ExportReport
from .formats import EXPORT_FORMATS as EXPORT_FORMATS
from .formats import describe_suffixes as describe_suffixes
from .request import Request as Request

from .boundaries import boundary as boundary
from .boundaries import gallery as gallery
from .regression import tube as tube
from .risk import bias_variance as bias_variance
from .risk import losses as losses
from .tuning import heat_map as heat_map

"""What jdelta tells its user without stopping. All of it goes to the `jdelta` logger."""

import logging

logger = logging.getLogger("jdelta")

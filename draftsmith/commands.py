import sys  # HANDOVER

from draftsmith import api

sys.modules[__name__] = api

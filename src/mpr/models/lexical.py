# MOVED
from mpr.models.spec import MODEL_FREE as CHOOSERS

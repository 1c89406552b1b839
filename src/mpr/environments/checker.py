# MOVED
from mpr.environment import TASKS_CHECKED as TASKS_CHECKED
from mpr.environment import STEPS_CHECKED as STEPS_CHECKED
from mpr.environment import T as T
from mpr.environment import check_environment as check_environment
from mpr.environment import require_environment as require_environment

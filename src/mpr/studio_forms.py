# MOVED
from mpr.studio import ProfileForm as ProfileForm
from mpr.studio import PlayForm as Form
from mpr.studio import AgentForm as AgentForm
from mpr.studio import Tasks as Tasks
from mpr.studio import Rounds as Rounds
from mpr.studio import Trials as Trials
from mpr.studio import TrainingInput as TrainingInput
from mpr.studio import TrainingSize as Size
from mpr.studio import read_size as read_size
from mpr.studio import with_profiles as with_profiles
from mpr.config import DEFAULT_PROFILE as DEFAULT_PROFILE

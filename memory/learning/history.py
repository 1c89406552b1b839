# MOVED
from mpr.memory.learning.backtest import Backtest as Backtest
from mpr.memory.learning.backtest import BlockedCall as BlockedCall
from mpr.memory.learning.backtest import Judged as Judged
from mpr.memory.learning.backtest import Share as Share
from mpr.memory.learning.backtest import Standing as Standing
from mpr.memory.learning.backtest import backtest as backtest
from mpr.memory.learning.backtest import share as share

import argparse
import concurrent.futures
import itertools
import os
import random
import tempfile
from pathlib import Path

from tests.children import ForkServer
from tests.conftest import ROUTES
from tests.soak import churn, endings

parser = argparse.ArgumentParser(prog="make soak ARGS=...")
parser.add_argument("--operations", type=int, default=1_000_000)
parser.add_argument("--endings", type=int, default=50, help="of each kind, in each activity")
parser.add_argument("--only", choices=endings.STATUSES, action="append", help="kind of ending")
parser.add_argument("--during", choices=endings.ACTIVITIES, action="append", help="activity")
parser.add_argument("--route", choices=ROUTES, default="native")
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
options = parser.parse_args()
os.environ.update(ROUTES[options.route])
print(f"--seed={options.seed} --route={options.route}", flush=True)


def end_many(ending, activity):
    failures = crashes = 0
    with tempfile.TemporaryDirectory() as folder, ForkServer(Path(folder)) as server:
        for seed in range(options.seed, options.seed + options.endings):
            try:
                crashes += endings.check(server.run, ending, activity, seed)
            except AssertionError as error:
                print(f"{activity}, {ending}, seed {seed}: {error}")
                failures += 1
    note = f", and {crashes} crashed in torch's allocator" if crashes else ""
    print(f"{activity}, {ending}: {failures} of {options.endings} wrong{note}", flush=True)
    return failures


if options.operations:
    churn.churn(options.operations, options.seed)
cases = itertools.product(options.only or endings.STATUSES, options.during or endings.ACTIVITIES)
if not options.endings:
    raise SystemExit
with concurrent.futures.ThreadPoolExecutor(3) as threads:
    raise SystemExit(any(list(threads.map(lambda case: end_many(*case), cases))))

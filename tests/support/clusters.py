"""A Ray cluster on the loopback interface that is up before the job, and has inherited nothing from it."""

import json
import os
import subprocess
from contextlib import contextmanager
from unittest.mock import patch

from rolltape.replayer.driver.cluster import _LOCAL

# As in rolltape's own local cluster, Ray's API server stays off: it would query the cloud's metadata service.
_HEAD = """
import json, sys, unittest.mock, ray
with unittest.mock.patch("ray._private.node.Node.start_api_server"):
    context = ray.init("local", include_dashboard=False, object_store_memory=2**28, **json.loads(sys.argv[1]))
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@contextmanager
def ray_cluster(python, variables, **resources):
    """Yields its address. With `num_gpus`, Ray counts that many whatever the machine has."""
    command = [python, "-P", "-c", _HEAD, json.dumps({"num_cpus": 2} | resources)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=variables | _LOCAL, **pipes) as head, patch.dict(os.environ, _LOCAL):
        yield head.stdout.readline().strip()

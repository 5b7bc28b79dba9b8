"""Print ~/.aws/credentials as a task on a private Ray reads it."""

import time
from pathlib import Path

from search.backends.ray_session import create_scratch_directory, start_local_ray

if __name__ == "__main__":
    with create_scratch_directory(Path.cwd()) as scratch_directory, start_local_ray(scratch_directory, 1, 0):
        import ray

        print(ray.get(ray.remote(lambda: (Path.home() / ".aws/credentials").read_text()).remote()))
        time.sleep(3)  # Long enough for Ray to export metrics, if it does.

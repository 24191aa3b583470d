"""Starts the tasks of a cluster one by one, or through `sharedfeed launch`."""

import json

from support import PIPES, environment, eventually, finish, python, write_script

from keras_sharedfeed.system.sockets import free_ports

SHAREDFEED = ["-m", "keras_sharedfeed.cli"]


class Cluster:
    def __init__(self, folder, script, **jobs):
        """`script` is what `write_script` takes, or a `Path` to run where it lies."""
        self.folder = folder
        self.script = write_script(folder, script) if isinstance(script, str) else script
        ports = iter(free_ports(sum(jobs.values())))
        self.jobs = {job: [f"127.0.0.1:{next(ports)}" for _ in range(n)] for job, n in jobs.items()}
        self.tasks, self._started = {}, []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for task in self._started:
            task.kill()
            task.wait()
        for log in sorted(self.folder.glob("*.log")):
            print(log.name, log.read_text()[-4000:])

    def start(self, job, index, *args):
        config = json.dumps({"cluster": self.jobs, "task": {"type": job, "index": index}})
        env = environment(TF_CONFIG=config, SHAREDFEED_LOCAL_SIZE=str(len(self.jobs["worker"])))
        with open(self.folder / f"{job}{index}.log", "a") as log:
            self.tasks[job, index] = python(
                [self.script, *args], forked=True, cwd=self.folder, env=env, stdout=log, stderr=log
            )
        self._started.append(self.tasks[job, index])

    def start_all(self, *args):
        for job, addresses in self.jobs.items():
            for index in range(len(addresses)):
                self.start(job, index, *args)

    def await_file(self, name):
        def is_there():
            assert not any(task.poll() for task in self.tasks.values())
            return (self.folder / name).exists()

        eventually(is_there, 200)

    def wait(self):
        return [task.wait(240) for task in self.tasks.values()]

    def output(self, job, index):
        return (self.folder / f"{job}{index}.log").read_text()


def run_cluster(folder, script, **jobs):
    """All tasks must end with status 0. The result is what they printed."""
    with Cluster(folder, script, **jobs) as cluster:
        cluster.start_all()
        tasks = cluster.tasks.values()
        eventually(lambda: any(t.poll() for t in tasks) or all(t.poll() == 0 for t in tasks), 280)
        assert {task.poll() for task in tasks} == {0}
        return "".join(cluster.output(*name) for name in cluster.tasks)


def start_launcher(folder, script, *options):
    command = [*SHAREDFEED, "launch", *options, write_script(folder, script)]
    return python(command, cwd=folder, env=environment(), **PIPES)


def launch(folder, script, *options, status=0):
    return finish(start_launcher(folder, script, *options), status, seconds=280)


def report(path, **values):
    with open(path, "w") as file:
        json.dump(values, file, default=lambda value: value.tolist())


def error_of(call):
    import keras_sharedfeed as sf

    try:
        call()
    except sf.FeedError as error:
        return f"{type(error).__name__}: {error}"
    return "no error"

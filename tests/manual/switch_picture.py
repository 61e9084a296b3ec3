"""Records a switch on a simulated GPU, and draws the daemon's history of it for the manual."""

import json
import time
from datetime import datetime

from client_process import Client
from harness import COMMPOOLCTL, REPO, Daemon, run, wait_until

HISTORY = REPO / "docs/images/switch.json"
PICTURE = HISTORY.with_suffix(".svg")
ROWS = [
    ("trainer", "HOLD", "has GPU memory", "#4477aa"),
    ("trainer", "SUSPEND", "offloads to the host", "#66aadd"),
    ("engine", "WAIT", "waits in the queue", "#888888"),
    ("engine", "RESUME", "restores from the host", "#66bb88"),
    ("engine", "HOLD", "has GPU memory", "#228833"),
]


def record(chunks=128, pause=0.5):
    """Returns the entries of the history, once the engine has taken the GPU from the trainer."""
    link = {"COMMPOOL_SIM_COSTS": "to_gpu_speed=200MiB,to_host_speed=200MiB"}
    limit = f"{2 * chunks + 8}MiB"
    with (
        Daemon("--gpu-limit", limit, "--host-limit", "1GiB", sim=True, env=link) as daemon,
        Client(daemon) as engine,
        Client(daemon) as trainer,
    ):

        def history():
            kinds = [f"--kind={kind}" for kind in ("hold", "wait", "suspend", "resume")]
            done = run(COMMPOOLCTL, "history", "--json", "--pool=gpu", *kinds, env=daemon.env)
            return json.loads(done.stdout)["entries"]

        for job, client in ("engine", engine), ("trainer", trainer):
            client("from switching import Filled")
            client(f"it = Filled(session, 'state', {chunks}, job={job!r})")
            if client is engine:
                client("it.region.suspend()")
        # The first switches also pin host memory, which a steady one does not.
        for leaver, arriver in [(trainer, engine), (engine, trainer)] * 2:
            arriver.begin("it.region.resume(60)")
            wait_until(daemon.waiters)
            leaver("it.region.suspend()")
            arriver.result()
        time.sleep(pause)
        engine.begin("it.region.resume(60)")
        wait_until(
            lambda: any(each["kind"].endswith("WAIT") and each["ongoing"] for each in history())
        )
        time.sleep(pause)
        trainer("it.region.suspend()")
        engine.result()
        wait_until(lambda: sum(each["kind"].endswith("RESUME") for each in history()) == 5)
        time.sleep(pause)
        return history()


def spans(entries):
    """The latest span of each row, in seconds from the start of the engine's wait."""
    found = {}
    for entry in entries:
        start = datetime.fromisoformat(entry["start_time"]).timestamp()
        key = entry["job"], entry["kind"].removeprefix("HISTORY_KIND_")
        found[key] = start, start + float(entry["duration"].removesuffix("s"))
    zero = found["engine", "WAIT"][0]
    return {key: (start - zero, end - zero) for key, (start, end) in found.items()}


def draw(entries):
    times = spans(entries)
    left, width, first, last = 210, 520, -0.1, times["engine", "HOLD"][1]

    def x(seconds):
        return f"{left + width * (max(seconds, first) - first) / (last - first):.1f}"

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 750 230" font-family="sans-serif" '
        'font-size="13">',
        '<rect width="750" height="230" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">One switch, on a simulated GPU</text>',
    ]
    for tick in range(int(last * 2) + 1):
        parts.append(f'<path d="M{x(tick / 2)} 34V200" stroke="#ddd"/>')
        parts.append(f'<text x="{x(tick / 2)}" y="218" text-anchor="middle">{tick / 2:g} s</text>')
    for row, (job, kind, label, colour) in enumerate(ROWS):
        (start, end), y = times[job, kind], 52 + 32 * row
        parts.append(f'<text x="10" y="{y + 4}">{job} {label}</text>')
        parts.append(f'<path d="M{x(start)} {y}H{x(end)}" stroke="{colour}" stroke-width="20"/>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    wanted = "kind", "job", "start_time", "duration", "size_bytes", "detail"
    entries = [{key: entry[key] for key in wanted} for entry in record()]
    HISTORY.write_text(json.dumps(entries, indent=1) + "\n")
    PICTURE.write_text(draw(entries))

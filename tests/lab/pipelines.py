import json


def toml(*jobs, before=""):
    """Each job is a dictionary. One level of tables is enough."""

    def value(item):
        if isinstance(item, dict):
            return "{" + ", ".join(f"{json.dumps(k)} = {value(v)}" for k, v in item.items()) + "}"
        return f"[{', '.join(map(value, item))}]" if isinstance(item, list) else json.dumps(item)

    tables = ("[[job]]\n" + "".join(f"{k} = {value(v)}\n" for k, v in job.items()) for job in jobs)
    return f"{before}\n{''.join(tables)}"


def job(name, run="true", **more):
    return {"name": name, **({} if "task" in more else {"run": run}), **more}


def until(name):
    """Shell code that waits for a file."""
    return f"until [ -e {name} ]; do sleep 0.05; done"

"""Settings on a table's columns that contradict each other, or would do nothing."""

from sitefold.config.schema import BUILT_IN_MODELS, Data, Settings

_FOR_TABLES = ("features", "ignore", "categorical")
_FOR_IMAGES = ("labels", "intensity", "image_size", "normalize", "skip_unreadable")


def target_columns(data: Data) -> list[str]:
    """Those that the job names as what to predict."""
    targets = data.target if isinstance(data.target, list) else [data.target]
    return [name for name in (*targets, data.time, data.event, data.censored) if name]


def table_refusals(settings: Settings) -> list[str]:
    return _on_targets(settings) + _on_features(settings)


def _on_targets(settings: Settings) -> list[str]:
    data, task = settings.data, settings.model.asked_task
    given = [key for key in ("target", "time", "event", "censored", "group") if getattr(data, key)]
    given = [key for key in given if (key, data.name, task) != ("group", "folder", "segment")]
    if data.name not in ("table", "folder", "text") or task == "segment":
        return [
            f"data.{key} names a column of a table, or of the label table of images, and this job reads neither. "
            "Remove it" + " and keep each patient on one side of your own split" * (key == "group")
            for key in given
        ] + ['A table has no masks. Set data.name = "folder", or another model.task'] * (data.name == "table")
    names = [_key(name) for name in (*target_columns(data), data.group) if name]
    is_survival = bool(data.time or data.event or data.censored or task == "survival")
    unsound = {
        "Survival needs both data.time and data.event, the columns of the time and of whether the event happened": (
            is_survival and not (data.time and (data.event or data.censored))
        ),
        "data.censored stands in place of data.event, and takes no data.positive. Keep it, or them": (
            data.censored and (data.event or data.positive)
        ),
        "data.time and data.event stand in place of data.target. Keep them, or it": is_survival and data.target,
        f"data.time and data.event are for survival, and the task is {task}. Remove them, or change model.task": (
            is_survival and task not in (None, "survival")
        ),
        "A table needs data.target, the column to predict; or data.time and data.event for survival": (
            data.name == "table" and not is_survival and not data.target
        ),
        'data.labels = "" takes the classes from the folders, so no column is a target. Remove it, or data.target': (
            data.labels == "" and (data.target or is_survival)
        ),
        "data.classes does nothing for survival or a regression. Remove it": (
            data.classes and (is_survival or (data.target and task == "regress"))
        ),
        "One column is named twice in data.target, data.time, data.event and data.group. Give each one role": (
            len(set(names)) < len(names)
        ),
    }
    return [reason for reason, applies in unsound.items() if applies]


def _on_features(settings: Settings) -> list[str]:
    data, model = settings.data, settings.model.name
    if data.name != "table":
        return [f'data.{key} is for data.name = "table". Remove it' for key in _FOR_TABLES if getattr(data, key)]
    found = [f"data.{key} is for images, not for a table. Remove it" for key in _FOR_IMAGES if getattr(data, key)]
    is_built_in = model in BUILT_IN_MODELS or model.startswith(("torchvision:", "timm:"))
    if is_built_in and model not in ("linear", "mlp") and not settings.train.script:
        found.append(f'The model {model} cannot take a table. Set model.name to "linear", "mlp" or "my_file:build"')
    others = {"target": target_columns(data), "ignore": data.ignore}
    others |= {role: [getattr(data, role)] for role in ("time", "event", "censored", "group")}
    role_of = {_key(name): role for role, names in others.items() for name in names if name}
    for key in ("features", "categorical"):
        found += [
            f"The column {name!r} is in both data.{key} and data.{role_of[_key(name)]}. Take it out of one"
            for name in getattr(data, key) or []
            if _key(name) in role_of
        ]
    features = set(map(_key, data.features or data.categorical))
    return found + [
        f"data.categorical has {name!r}, which is not in data.features. Add it there, or take it out"
        for name in data.categorical
        if _key(name) not in features
    ]


def _key(name: str) -> str:
    return " ".join(name.casefold().split())

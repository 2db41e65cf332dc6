"""A canary wherever a patient's data lives, every kind of job on provisioned kits, and no canary beyond the site."""

import io
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from nvflare.fuel.flare_api.flare_api import new_secure_session

from commands import metrics, result, sitefold
from data_support import write_dicom, write_noise
from hf_support import tiny_model, write_lines
from job_folders import write_job
from mask_folders import write_pairs
from sitefold.flare.deployment import Admin
from sitefold.flare.kit import make_safe
from sitefold.flare.provisioning import SERVER, provision
from sitefold.processes import ProcessTree, reserve_port
from table_support import saved

PATIENTS = range(48)
QUICK = {"model.name": "linear", "train.ranks": 1, "train.threads": 1, "train.device": "cpu", "federation.rounds": 1}
TABLE, IMAGES = {"data.name": "table", "data.target": "outcome"}, {"data.name": "folder", "data.image_size": 8}
VISITS = TABLE | {"data.path": "visits.csv", "data.group": False, "data.categorical": ["illness", "Nachname"]}
TEXTS = {"data.name": "text", "data.path": "notes.jsonl", "data.target": "outcome"}
# The jobs that north runs alone.
JOBS = {
    "texts": TEXTS,
    "table": VISITS,
    "stats": VISITS,
    "masks": IMAGES | {"data.path": "masks", "model.name": "unet", "model.widths": [4, 4]},
}
# In one job each site has another kind of images. West has a class of one patient, and so is left out.
PICTURES = {
    "north": {"data.skip_unreadable": True},
    "south": {"data.path": "labelled", "data.target": "outcome", "data.group": "patient_id"},
    "west": {"data.path": "folders"},
}
# In another each finds a fault: a bad file, a bad cell, and a table with no header.
FAULTY = {
    "north": {"data.image_size": 8},
    "south": TABLE | {"data.path": "torn.csv", "data.group": "patient_id"},
    "west": TABLE | {"data.path": "bare.csv", "data.target": "other"},
}


def by_site(own_settings, min_sites):
    settings = {f"sites.{site}.{key}": value for site, own in own_settings.items() for key, value in own.items()}
    return settings | {"data.name": "folder", "data.path": "dicom", "federation.min_sites": min_sites}


def plant(data):
    rng = np.random.default_rng(0)
    people = pd.DataFrame(
        {
            "patient_id": [f"CanaryId{n}" for n in PATIENTS],
            "Nachname": [f"CanaryName{n}" for n in PATIENTS],
            "illness": ["CanaryPox" if n == 0 else "common cold" for n in PATIENTS],
            "outcome": [("ill", "well")[n % 2] for n in PATIENTS],
            "split": ["train" if n < 36 else "test" for n in PATIENTS],
        }
    )
    visits = people.loc[people.index.repeat(12)].assign(crp=rng.normal(9, 2, 12 * len(people)).round(2))
    saved(visits, data / "visits.csv")
    saved(visits.assign(crp=["CanaryCell", *visits.crp[1:]]), data / "torn.csv")
    rows = (f"CanaryRow{n},{50 + n}.5,{('ill', 'well')[n % 2] if n else 'other'}" for n in PATIENTS)
    (data / "bare.csv").write_text("\n".join(rows))
    notes = people.assign(text=[f"CanaryText {name} was seen." for name in people.Nachname])
    write_lines(data / "notes.jsonl", notes.to_dict("records"))
    saved(people.assign(file=[f"CanaryFile{n}.png" for n in PATIENTS]), data / "labelled/labels.csv")
    for n, one in people.iterrows():
        write_noise(data / f"labelled/CanaryFile{n}.png", n, (8, 8))
        write_noise(data / f"folders/{one.split}/{one.outcome if n else 'CanaryClass'}/CanaryFile{n}.png", n, (8, 8))
        tags = {"PatientID": one.patient_id, "PatientName": one.Nachname, "StudyDescription": "CanaryTag"}
        pixels = rng.integers(0, 255, (8, 8), np.uint8)
        write_dicom(data / f"dicom/{one.split}/{one.outcome}/CanaryFile{n}.dcm", pixels, bits=8, **tags)
        write_pairs(data / "masks" / one.split, [n])
    (data / "dicom/train/ill/CanaryTorn.dcm").write_bytes(b"CanaryBytes")
    for file in list((data / "masks").rglob("*.png")):
        file.rename(file.with_name(f"Canary{file.name}"))


def unzipped(content):
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return content + b"".join(unzipped(archive.read(name)) for name in archive.namelist())


def holding(word, *places):
    files = (file for place in places for file in (place, *place.rglob("*")) if file.is_file())
    return [str(file) for file in files if word in (file.name.encode() + unzipped(file.read_bytes())).lower()]


@pytest.mark.slow
def test_no_canary_leaves_the_site(tmp_path_factory, forks):
    folder = tmp_path_factory.mktemp("ward")  # the test's own name would be found in every path
    base, admins = tiny_model(folder / "base", "bert"), folder / "admin"
    with ProcessTree() as tree, reserve_port() as port:
        kits = provision(folder, list(FAULTY), port.getsockname()[1])
        north = kits.root / "north"
        plant(north / "data")
        for kit in (north, kits.root / SERVER):
            make_safe(kit, ["data", str(base)])
        kits.start(SERVER, tree, folder / "server.log", {})
        kits.start("north", tree, folder / "north.log", forks.env)

        def run(name, settings, status=0):
            job, command = write_job(admins / f"job {name}", QUICK | settings), "stats" if name == "stats" else "run"
            return sitefold(command, job, "--on", kits.admin, "--out", name, cwd=admins, status=status)

        jobs = JOBS | {"texts": TEXTS | {"model.name": f"hf:{base}"}}
        with Admin(kits.admin, 120) as admin, ThreadPoolExecutor(4) as pool:
            admin.wait_for_sites(bool, 120)
            list(pool.map(run, jobs, jobs.values()))
            for site in ("south", "west"):  # only now, since a job goes to every site that is connected
                shutil.copytree(north / "data", kits.root / site / "data", dirs_exist_ok=True)
                kits.start(site, tree, folder / f"{site}.log", forks.env)
            admin.wait_for_sites(lambda sites: len(sites) == len(FAULTY), 120)
            pictures = pool.submit(run, "pictures", by_site(PICTURES, min_sites=2) | IMAGES)
            output = run("faults", by_site(FAULTY, min_sites=1), status=None)
        assert all(f"{site}: its settings or data are wrong" in output for site in FAULTY), output
        assert "a class that the run began without" in pictures.result()
        assert sorted(metrics(admins / "pictures")[0]["missed"]) == ["west"]
        assert all(result(admins / name)["status"] == "completed" for name in (*JOBS, "pictures"))

        with closing(new_secure_session("admin@example.com", str(kits.admin))) as session:
            ids = [job["job_id"] for job in session.list_jobs()]
            logs = [log.relative_to(north) for log in north.glob("sitefold/*/site.log")]
            commands = [
                "check_status client",
                "list_jobs -d",
                "sys_info client",
                "report_env north",
                "ls north data/labelled",
            ]
            commands += [
                f"{verb} north {file}" for verb in ("cat", "tail", "head") for file in ("data/torn.csv", *logs)
            ]
            south = kits.root / "south"
            commands += [f"cat south {log.relative_to(south)}" for log in south.glob("sitefold/*/site.log")]
            commands += [f"{verb} {job} client" for verb in ("show_errors", "show_stats") for job in ids]
            (admins / "answers.txt").write_text(str([session.api.do_command(command) for command in commands]))
            for job in ids:
                session.download_job_result(job, str(admins / "downloads"))

    beyond = [admins, kits.admin, kits.root / SERVER, folder / "server.log"]
    assert holding(b"canary", *beyond) == []
    # The search can find things: what ten patients share does leave, and the site's own logs have the details.
    assert len(ids) == len(JOBS) + 2 and all(
        holding(b"common cold", place)
        for place in (admins / "table", admins / "stats", admins / "downloads", kits.root / SERVER / "store")
    )
    for site, word in {"north": b"canarytorn", "south": b"canarycell", "west": b"canaryclass"}.items():
        assert holding(word, kits.root / site / "sitefold")

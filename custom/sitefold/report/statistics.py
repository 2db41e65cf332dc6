"""The page of `sitefold stats`."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from sitefold.data.statistics.figures import Statistics
from sitefold.files import replacing
from sitefold.report import formats, statistics_rows
from sitefold.report.charts import INK, colour
from sitefold.runs.folder import RunFolder

_MOST_BLOCKS = 1000


def write_statistics_page(folder: RunFolder) -> Path:
    whole = Statistics.read(folder.statistics)
    blocks = statistics_rows.blocks(whole)
    templates = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=templates, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.get_template("statistics.html").render(
        whole=whole,
        blocks=blocks[:_MOST_BLOCKS],
        more=len(blocks[_MOST_BLOCKS:]),
        notes=statistics_rows.notes(whole),
        colours=[*map(colour, range(len(whole.sites))), INK],
        formats=formats,
    )
    with replacing(folder.statistics_page) as scratch:
        scratch.write_text(page, "utf-8", errors="replace")
    return folder.statistics_page

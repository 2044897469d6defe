"""A MkDocs hook that adds benchmarks/results to the site, so that links to it work there too."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    for path in sorted(ROOT.glob("benchmarks/results/*")):
        uri = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, uri, abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    """In the site, the manual's pages lie beside benchmarks/ and not in docs/."""
    return markdown.replace("](../benchmarks/", "](benchmarks/").replace(
        "](../../docs/", "](../../"
    )

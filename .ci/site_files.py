"""Root the site at the repository, so that a link works alike there and in a source browser."""

from pathlib import Path

from mkdocs.structure.files import File, Files, set_exclusions

ROOT = Path(__file__).resolve().parents[1]
PATTERNS = [
    "*.md",
    "docs/**/*.*",
    "examples/**/*.py",
    "LICENSE",
    "pyproject.toml",
    "preval/_fit/method.py",
    "preval/backend/_protocol.py",
]


def on_files(files, config):
    paths = [str(path.relative_to(ROOT)) for pattern in PATTERNS for path in ROOT.glob(pattern)]
    repository_files = [
        File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths
    ]
    files = Files([*repository_files, *(file for file in files if file.src_dir != config.docs_dir)])
    set_exclusions(files, config)
    return files

site_name: preval
site_description: Calibrated linear classification with nothing to tune
strict: true
use_directory_urls: false  # so that the site opens from disk
hooks: [.ci/site_files.py]
watch: [README.md, CHANGELOG.md, preval]
validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: [griffe_inherited_docstrings]
            filters: ["!^_", "!^onnx_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - Start:
      - docs/when.md
      - docs/attributes.md
      - docs/migrating.md
  - Guides:
      - docs/guides/biomarker.md
      - docs/guides/linear-probe.md
      - docs/guides/text.md
      - docs/guides/time-series.md
      - docs/guides/raw-table.md
      - docs/guides/library.md
  - Topics:
      - docs/input.md
      - docs/tables.md
      - docs/many-targets.md
      - docs/evidence.md
      - docs/storing.md
      - docs/large-data.md
      - docs/backends.md
  - Reference:
      - docs/api.md
      - docs/method.md
      - docs/real-data.md
      - docs/benchmarks.md
      - docs/architecture.md
      - CHANGELOG.md

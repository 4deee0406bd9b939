site_name: ra-blocks
site_description: Design, train and evaluate adversarially robust image classifiers
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]
exclude_docs: "*.py"
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - Seven tasks: tasks.md
  - Guide:
      - networks.md
      - retrofit.md
      - blocks.md
      - data.md
      - augmentation.md
      - training.md
      - sprint.md
      - pretrained.md
      - lightning.md
      - python.md
      - evaluation.md
      - sweeps.md
      - clusters.md
      - reports.md
      - search.md
      - speed.md
  - Reference:
      - config.md
      - api.md
      - files.md
      - recipes.md
      - papers.md
      - departures.md
  - contributing.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true  # Methods show their inherited arguments only once they are imported.
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            show_if_no_docstring: true
            separate_signature: true
            line_length: 88
            docstring_section_style: list
            docstring_options: {warnings: false}

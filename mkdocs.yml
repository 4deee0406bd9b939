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
  - Overview: index.md
  - quickstart.md
  - networks.md
  - fine-tuning.md
  - weights.md
  - training.md
  - data.md
  - sweeps.md
  - evaluation.md
  - reports.md
  - search.md
  - lightning.md
  - extending.md
  - papers.md
  - benchmarks.md
  - reference.md
  - api.md
  - contributing.md
  - CHANGELOG.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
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

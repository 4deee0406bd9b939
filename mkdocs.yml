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
  - Start:
      - Overview: index.md
      - tasks.md
  - Get a network:
      - networks.md
      - retrofit.md
      - blocks.md
      - search.md
      - pretrained.md
      - weights.md
  - Train it:
      - training.md
      - data.md
      - augmentation.md
      - sprint.md
      - sweeps.md
      - clusters.md
  - Measure it:
      - evaluation.md
      - reports.md
  - Reproduce a paper:
      - recipes.md
      - papers.md
      - departures.md
  - Use your own code:
      - lightning.md
      - python.md
      - extending.md
  - Reference:
      - glossary.md
      - suites.md
      - specs.md
      - config.md
      - api.md
      - files.md
      - speed.md
  - The project:
      - upgrading.md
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

site_name: aiotensor
site_dir: build/site
strict: true
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - admonition
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/fence_examples.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_overloads: false
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - concepts.md
      - comparison.md
      - from-dataloader.md
  - Rules:
      - waiting.md
      - modes.md
      - transfers.md
      - workers.md
      - pipelines.md
      - loading.md
      - training.md
      - composing.md
      - trainers.md
      - serving.md
      - streaming.md
      - chat-server.md
      - offloading.md
      - observing.md
      - backends.md
      - troubleshooting.md
      - reference.md
  - The project:
      - support.md
      - performance.md
      - reliability.md
      - architecture.md

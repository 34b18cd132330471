site_name: jipu
site_description: Pipeline parallelism for plain JAX
site_dir: build/site
use_directory_urls: false  # so that the site also opens from a folder
strict: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - first-pipeline.md
      - guide.md
  - Port your model:
      - own-model.md
      - marking.md
      - recipes.md
  - Run on GPUs and several hosts:
      - gpus.md
      - meshes.md
      - processes.md
      - compiled.md
  - Make it fit:
      - Memory: memory.md
  - Make it fast:
      - Schedules and compile time: speed.md
      - reports.md
      - planner.md
  - Generate and serve:
      - generation.md
      - serving.md
  - Troubleshoot:
      - Symptoms: troubleshooting.md
      - limits.md
  - Reference:
      - api.md
      - targets.md
      - performance.md
      - file-format.md
      - architecture.md
  - Graphcore's chips:
      - tile-model.md
      - porting.md

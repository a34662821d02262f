site_name: Headrace
site_dir: build/site
use_directory_urls: false  # So that the built pages open from a folder, with no server.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Otherwise each page fetches fonts from Google.
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 76
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - index.md
      - tutorial.md
      - concepts.md
  - Guides:
      - environments.md
      - stepping.md
      - policies.md
      - learning.md
      - jax.md
      - replay-buffer.md
      - examples.md
      - tuning.md
      - clusters.md
      - hosts.md
      - leagues.md
      - teams.md
      - policy-map.md
      - central-inference.md
      - recording.md
      - recording-training.md
      - rllib.md
  - Reference:
      - batch.md
      - options.md
      - api.md
      - performance.md
  - Formats:
      - checkpoint-format.md
      - recording-format.md
      - state-format.md
      - replay-buffer-format.md
  - Contributors:
      - architecture.md

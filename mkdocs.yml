site_name: minigrad
site_description: Automatic differentiation, neural networks and optimizers, small enough to read
use_directory_urls: false  # so that site/index.html also works straight from the disk
hooks:
  - docs/hooks/course_pages.py
  - docs/hooks/source_pages.py
  - docs/hooks/maths.py
  - docs/hooks/cross_references.py
  - docs/hooks/tutorial_outputs.py
exclude_docs: |
  hooks/
  make_notebook.py
  __pycache__/
  *.safetensors
not_in_nav: /source/
watch: [minigrad, examples, course]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # Pygments colours the code instead, so that the site needs no network
  navigation_depth: 2
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            signature_crossrefs: true
            extensions: ["docs/hooks/reference.py:Reference"]
            filters: public
            show_root_toc_entry: false
            show_source: false
            show_bases: false  # most bases are private, and their members are shown under each subclass
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            show_if_no_docstring: true
            show_labels: false
            line_length: 90

nav:
  - index.md
  - Learn:
      - tutorial.md
      - backpropagation.md
      - examples.md
      - coming_from.md
      - debugging.md
      - testing.md
  - The course:
      - course.md
      - The workbook: workbook/start.md
      - workbook/labs/01-finite-differences.md
      - workbook/labs/02-tape.md
      - workbook/labs/03-backward.md
      - workbook/labs/04-arrays.md
      - workbook/labs/05-modules.md
      - workbook/labs/06-optimizers.md
      - workbook/labs/07-devices.md
      - workbook/labs/08-convolution.md
      - workbook/labs/09-attention.md
      - workbook/labs/10-compiler.md
  - Use:
      - tensors.md
      - transforms.md
      - fft.md
      - modules.md
      - distributions.md
      - data.md
      - optimizers.md
      - jit.md
      - loops.md
      - ensembles.md
      - devices.md
      - parallel.md
      - checkpoints.md
      - shipping.md
  - Look inside:
      - internals.md
      - architecture.md
      - compiler.md
      - extending.md
      - performance.md
      - limits.md
  - API reference:
      - api/minigrad.md
      - api/nn.md
      - api/functional.md
      - api/init.md
      - api/optim.md
      - api/schedules.md
      - api/data.md
      - api/random.md
      - api/distributions.md
      - api/tree.md
      - api/linalg.md
      - api/fft.md
      - api/testing.md
      - api/explain.md
      - api/parallel.md

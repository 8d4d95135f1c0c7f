site_name: cm2ray
site_dir: build/site
# The pages link to each other as files, so the site also opens without a server.
use_directory_urls: false
theme:
  name: readthedocs
  # The theme would load its highlighter from another host.
  highlightjs: false
extra_css: [tables.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - index.md
      - tutorial.md
      - concepts.md
      - troubleshooting.md
  - Prepare data:
      - data.md
      - importers.md
      - sync.md
  - Train:
      - settings.md
      - events.md
      - sensors.md
      - adding-a-sensor.md
      - growing.md
      - report.md
      - encoders.md
      - cm3t.md
  - Experiment:
      - runs.md
      - search.md
      - ablation.md
      - tracking.md
  - Deploy:
      - models.md
      - timelines.md
      - watch.md
      - edge.md
      - onnx.md
      - serving.md
      - scoring.md
  - Scale:
      - clusters.md
      - kubernetes.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - tables.md
      - recordings.md
      - time-series.md
      - annotations.md
      - weights.md
      - performance.md
  - Background:
      - method.md
      - compact.md
      - cm3t-method.md
      - architecture.md
      - internals.md

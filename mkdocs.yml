site_name: jobqueue
site_description: Dask on HPC batch schedulers
use_directory_urls: false # So that it can be read from disk.
theme:
  name: readthedocs
  highlightjs: false # It would come from another site.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Getting started: index.md
  - Guides:
      - migration.md
      - jupyter.md
      - environment.md
      - campaigns.md
      - sweeps.md
      - costs.md
      - gpus.md
      - nodes.md
      - remote.md
      - tools.md
      - troubleshooting.md
  - Reference:
      - options.md
      - api.md
      - cli.md
      - scaling.md
      - pools.md
      - detached.md
      - security.md
  - Schedulers: # Links to the plugins' READMEs.
      - Slurm: schedulers/slurm.md
      - LSF: schedulers/lsf.md
      - PBS, Torque and Moab: schedulers/pbs.md
      - Grid Engine: schedulers/sge.md
      - HTCondor: schedulers/htcondor.md
      - Flux: schedulers/flux.md
      - OAR: schedulers/oar.md
      - Cobalt: schedulers/cobalt.md
      - DRMAA: schedulers/drmaa.md
  - Plugins:
      - plugins.md
      - tutorial.md
      - hooks.md
  - Background:
      - architecture.md
      - performance.md
      - soak.md

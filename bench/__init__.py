"""Times fastdl beside its peers. `python -m bench --help` lists the options."""

"""The library, one subpackage a stage. Private, and free of Prefect."""

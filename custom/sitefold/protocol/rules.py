"""The behaviours that a run keeps from its start to its end, whichever Sitefold goes on with it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    """Every new run has them all. `runs/migrate.py` says which of them a stored run began without."""

    # A sample's side of a hold-out goes by a hash of what it is. Without: by its position in the list.
    hold_out_by_identity: bool = True
    # DICOM is read, and deep pixels are checked. Without: a stack's first page, and 16 bits divided by 65,535.
    medical_images: bool = True
    # Images are not cropped or flipped unasked, masks are scored at their own size, and long texts get windows.
    whole_inputs: bool = True
    # Readers look for patients, copies, headers, encodings and what labels mean, and ask where they are in doubt.
    examines_data: bool = True
    # Training finds out what outputs mean, which class is positive, and how a script's ranks draw and count samples.
    # It refuses what would be silently wrong. Without: logits, the second class, and a warning.
    examines_training: bool = True
    # The best model is chosen on samples that are set aside from training. Without: on the test data.
    best_on_validation: bool = True

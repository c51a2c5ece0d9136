"""The DICOM listener: a C-ECHO and C-STORE SCP built on pynetdicom's state machine."""

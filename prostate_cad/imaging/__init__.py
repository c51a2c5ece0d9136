"""Image geometry, resampling, registration and case directories, without models or DICOM."""

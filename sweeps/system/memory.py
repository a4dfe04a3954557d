"""Tell an error that means "out of memory" from the others."""

KINDS = {"MemoryError", "ResourceExhaustedError", "OutOfMemoryError"}
# A full card also shows as TensorFlow's InternalError or UnknownError, which only these words tell apart.
PHRASES = (
    "Dst tensor is not initialized",  # a copy to the card, whose target could not be allocated
    "RESOURCE_EXHAUSTED: Out of memory",  # XLA, while it tries out kernels
    "CUDA_ERROR_OUT_OF_MEMORY",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
)


def is_out_of_memory(error: BaseException | None) -> bool:
    causes = (error, error.__cause__) if error else ()
    return any(type(one).__name__ in KINDS or any(phrase in str(one) for phrase in PHRASES) for one in causes)

"""The errors that a user can mend. `ra` shows these as one line, and all others with their traceback."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class InputError(ValueError):
    """A value, file or setting that cannot be used. The message names it and gives a remedy.

    It is a `ValueError`. Where a file is missing, the error is a `FileNotFoundError` as well, and where
    the system refuses a read or a write, an `OSError`.

    Examples:
        >>> from ra_blocks import InputError, get_spec
        >>> try:
        ...     get_spec("ra_resnet5")
        ... except InputError as error:
        ...     print(str(error).partition(" Choose")[0])
        Unknown model 'ra_resnet5'. Did you mean 'ra_resnet50'?
    """


class FileError(OSError, InputError):
    """The system refused to read or write a file, as it does on a full disk."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}." if self.filename else super().__str__()


class MissingFileError(FileNotFoundError, FileError):
    """A file or folder that was named does not exist."""


class ForbiddenFileError(PermissionError, FileError):
    """The user may not read or write a file."""


class DivergenceError(InputError, FloatingPointError):
    """The training settings drove the loss or a weight to infinity or NaN."""


class ProcessDiedError(ChildProcessError, InputError):
    """A process of the job was killed from outside, so there is no traceback to show."""


class ResumableError(InputError):
    """The work so far is kept, and can go on once the cause is mended. A search stops and fails no trial."""


class UnreadableImageError(ResumableError):
    """Image files cannot be decoded. `files` has the message for each path, and the error shows the first."""

    def __init__(self, files: Mapping[str, str]) -> None:
        super().__init__(dict(files))
        self.files = dict(files)

    def __str__(self) -> str:
        others = f" {len(self.files) - 1} more cannot be read either." if len(self.files) > 1 else ""
        return next(iter(self.files.values())) + others


class TooLargeToFitError(InputError, MemoryError):
    """The work does not fit into the device's memory."""


class OutOfMemoryError(TooLargeToFitError, ResumableError):
    """The work does not fit into memory, but may fit in smaller batches."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. The message must tell, since PyTorch has a class for CUDA alone."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED", "std::bad_alloc")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


@contextmanager
def memory_errors(remedy: str, *, can_divide: bool = True) -> Iterator[None]:
    """Raise a failed allocation as an `InputError` that ends in `remedy`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, InputError) or not is_out_of_memory(error):
            raise
        message = first_line(error).rpartition("] ")[2]  # Without the place in PyTorch's source.
        cause = ". ".join(message.split(". ")[:2])
        kind = OutOfMemoryError if can_divide else TooLargeToFitError
        raise kind(f"Out of memory ({cause}). {remedy}") from None


@contextmanager
def file_errors() -> Iterator[None]:
    """Raise the system's refusals as a `FileError`. It must enclose only our own reads and writes."""
    try:
        yield
    except OSError as error:
        if isinstance(error, InputError) or error.errno is None:
            raise
        kind = {FileNotFoundError: MissingFileError, PermissionError: ForbiddenFileError}.get(type(error))
        raise (kind or FileError)(error.errno, error.strerror, error.filename) from None


def first_line(error: object) -> str:
    """The start of another library's message, to quote inside one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")

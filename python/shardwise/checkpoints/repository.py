"""A folder on disk, or a repository on the hub whose files are downloaded when they are asked for."""

import contextlib
import functools
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from shardwise import _core
from shardwise._util import arguments
from shardwise.checkpoints.files import is_file
from shardwise.errors import ArgumentError, ConfigError, NotFoundError

Token = str | bool | None


def _checked_token(token: object) -> Token:
    """No message shows it. HTTP libraries would quote one that cannot be sent as a header."""
    if token is None or isinstance(token, bool):
        return token
    if not isinstance(token, str):
        raise ArgumentError(f"token is a {type(token).__name__}; give text, or False to send none")
    if not re.fullmatch(r"[!-~]+", token.strip()):
        raise ConfigError("token is empty, or has a space or a character that is not ASCII; copy it again")
    return token.strip()


def _checked_subfolder(subfolder: object) -> PurePosixPath:
    if not isinstance(subfolder, str | os.PathLike | None):
        raise arguments.wrong_type("subfolder", subfolder, "a path")
    path = PurePosixPath(subfolder or "")
    if path.is_absolute() or ".." in path.parts:
        raise ConfigError(f"subfolder={subfolder!r} leads out of the model's folder; give a path inside it")
    return path


@contextlib.contextmanager
def _progress_bars_off() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if are_progress_bars_disabled() or os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS"):  # The user has chosen.
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


class Repository:
    """Of a hub model, `path` holds the files that match `first` at once, and others once they are fetched."""

    def __init__(
        self, model: object, revision: str | None, subfolder: object, token: object, *, first: Sequence[str]
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise arguments.wrong_type("model", model, "a hub name or a folder")
        self._model: str = os.fspath(model)
        self._revision, self._subfolder, self._token = revision, _checked_subfolder(subfolder), _checked_token(token)
        self.name = f"{self._model}/{self._subfolder}" if self._subfolder.parts else self._model
        root = Path(os.path.expanduser(self._model))  # noqa: PTH111 - Path.expanduser raises on unknown users
        self.on_hub = not (self._model and os.path.isdir(root))  # noqa: PTH112 - Path.is_dir raises on odd names
        self._can_download = self.on_hub
        if self.on_hub:
            with _progress_bars_off():
                root = self._download(first)
            self._revision = root.name  # The commit, so that later files belong with these.
        elif revision is not None:
            raise ConfigError(f"revision={revision!r} applies to hub models, and {self._model} is a folder; omit it")
        self.path = root / self._subfolder

    def has(self, name: str) -> bool:
        return is_file(self.path / name)

    def fetch(self, names: Sequence[str], *, quietly: bool = False) -> None:
        """Those of these files that the hub has, or that the cache has if the hub is out of reach."""
        if self._can_download and not all(map(self.has, names)):
            with _progress_bars_off() if quietly else contextlib.nullcontext():
                self._download([glob.escape(name) for name in names])

    def fetch_matching(self, patterns: Sequence[str]) -> None:
        if self._can_download:
            self._download(patterns)

    def _download(self, patterns: Sequence[str]) -> Path:
        from huggingface_hub import constants, errors, snapshot_download

        if is_file(self._model):
            raise NotFoundError(f"{self._model} is a file; give the folder that holds config.json and the weights")
        inside = PurePosixPath(glob.escape(str(self._subfolder)))
        # Even without the hub these must be there, if the repository is known to have them.
        essential = [str(inside / name) for name in ("config.json", _core.ADAPTER_CONFIG_NAME)]
        snapshot = functools.partial(snapshot_download, self._model, revision=self._revision, token=self._token)
        try:
            return Path(snapshot(allow_patterns=[*essential, *(str(inside / pattern) for pattern in patterns)]))
        except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
            # A cache that transformers filled lacks the files that it had no use for, and must do without the hub.
            if constants.HF_HUB_OFFLINE or isinstance(error, getattr(errors, "IncompleteSnapshotError", ())):
                self._can_download = False
                with contextlib.suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
                    return Path(snapshot(allow_patterns=essential, local_files_only=True))
            reason = str(error).strip().partition("\n")[0]
            raise NotFoundError(
                f"{self._model!r} is no folder, and could not be fetched from the hub ({reason}); "
                "check the name, the revision, the network and your access"
            ) from error

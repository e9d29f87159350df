class Rule:
    @property
    def state_names(self) -> tuple[str | None, str | None, str | None]: ...

class SgdRule(Rule):
    def __init__(
        self,
        momentum: float,
        dampening: float,
        nesterov: bool,
        lr_in_velocity: bool,
        decoupled_decay: bool,
        maximize: bool,
        check_finite: bool,
    ) -> None: ...

class MomentumRule(Rule):
    def __init__(
        self, beta: float, decoupled_decay: bool, maximize: bool, check_finite: bool
    ) -> None: ...

class RmspropRule(Rule):
    def __init__(
        self,
        beta: float,
        eps: float,
        eps_inside_root: bool,
        centered: bool,
        momentum: float,
        lr_in_velocity: bool,
        decoupled_decay: bool,
        maximize: bool,
        check_finite: bool,
    ) -> None: ...

class AdamRule(Rule):
    def __init__(
        self,
        beta1: float,
        beta2: float,
        eps: float,
        amsgrad: bool,
        eps_before_correction: bool,
        decoupled_decay: bool,
        maximize: bool,
        check_finite: bool,
    ) -> None: ...

//! What goes wrong, and when.

use std::sync::Arc;

use muster_model::time::Span;
use muster_state::State;

use super::clock::Event;
use super::slurm::Slurm;
use super::violation::Checked;
use super::world::World;

/// In seconds, either way.
const CLOCK_ERRORS: [i64; 4] = [0, 20, 3600, 86_400];

impl World<'_> {
    pub(super) fn inject_fault(&mut self) -> Checked {
        self.clock.soon(22_000, Event::Fault);
        let number = self.clock.below(self.machines.len());
        match self.clock.below(20) {
            0..4 => self.depose(),
            4..14 => self.trouble_machine(number),
            14 | 15 => self.fill_disk(number),
            16 | 17 => self.jump_clocks(number),
            _ => self.lose_history(),
        }
    }

    fn trouble_machine(&mut self, number: usize) -> Checked {
        let (clock, machine) = (&mut self.clock, &mut self.machines[number]);
        machine.hang_up(clock, &self.conditions);
        self.tally.broken_connections += 1;
        let fault = clock.below(10);
        if fault >= 2 {
            machine.cut_off_until = clock.within(90_000);
        }
        let what = match fault {
            0..2 => "loses its connection",
            2..7 => "is cut off",
            7 => {
                machine.lose_power(clock.now);
                "loses power"
            }
            _ => {
                machine.reboot(clock.now, &self.conditions);
                self.tally.reboots += 1;
                "is rebooted"
            }
        };
        machine.settle(clock, &self.conditions)?;
        self.say(format_args!("n{number} {what}"));
        Ok(())
    }

    fn fill_disk(&mut self, number: usize) -> Checked {
        self.say(format_args!("the disk of n{number} is full"));
        self.tally.full_disks += 1;
        self.clock.soon(40_000, Event::RoomOnDisk(number));
        self.machines[number].set_full(true, &mut self.clock, &self.conditions);
        self.machines[number].settle(&mut self.clock, &self.conditions)
    }

    /// A leader whose clock jumps ends its term.
    fn jump_clocks(&mut self, number: usize) -> Checked {
        let [of_servers, of_machine] = [(); 2].map(|()| {
            let sign = self.clock.pick(&[-1, 1]);
            Span::seconds(sign * self.clock.pick(&CLOCK_ERRORS))
        });
        self.say(format_args!(
            "the servers' clock is off by {of_servers}, and that of n{number} by {of_machine}"
        ));
        self.tally.clock_jumps += 1;
        (self.clock_error, self.machines[number].clock_error) = (of_servers, of_machine);
        self.depose()
    }

    fn lose_history(&mut self) -> Checked {
        let Some(backup) = self.backup.clone().filter(|_| !self.is_rebuilt) else {
            return Ok(());
        };
        // Work that is found afterwards can overfill a partition, which the scheduler's checker would
        // take for the planner's mistake.
        if self.slurm.as_ref().is_some_and(Slurm::has_capacity_limit) {
            return Ok(());
        }
        self.depose()?;
        match self.clock.below(3) {
            0 => {
                self.say(format_args!(
                    "the servers start on older copies of their disks"
                ));
                self.tally.older_disks += 1;
                self.is_cold = true;
                self.replace_state(backup)
            }
            1 => self.restore(),
            _ => {
                self.say(format_args!("all servers are lost, and start empty"));
                (self.is_rebuilt, self.is_cold) = (true, true);
                self.clock.soon(60_000, Event::Restore);
                self.log.replace(Arc::new(State::new()))
            }
        }
    }

    pub(super) fn restore(&mut self) -> Checked {
        self.depose()?;
        let (Some(backup), old) = (self.backup.clone(), self.log.state.clone()) else {
            return Ok(());
        };
        self.say(format_args!(
            "the backup of entry {} is restored",
            backup.index()
        ));
        self.tally.restores += 1;
        self.is_rebuilt = false;
        let index = old.index().max(backup.index()) + 1;
        self.replace_state(Arc::new(State::clone(&backup).resumed_at(index, &old)))
    }

    fn replace_state(&mut self, state: Arc<State>) -> Checked {
        self.history.go_back_to(&state);
        if let Some(slurm) = &mut self.slurm {
            slurm.lose_history(&mut self.history);
        }
        self.heard.clear();
        self.log.replace(state)
    }
}

//! Divides the memory for weights between models, as a pure function of what each asks for.

use std::time::Duration;

/// What one model asks for. Its sizes are in bytes, and `minimum <= floor <= wanted`.
#[derive(Clone, Copy, Debug)]
pub struct WeightDemand {
    /// With less than this it cannot run.
    pub minimum: u64,
    /// What `-pin` or `-maxmem` guarantees it.
    pub floor: u64,
    /// All that it could use.
    pub wanted: u64,
    /// Its share until now.
    pub current: u64,
    /// Busy models share memory in proportion to this. Zero if it is idle.
    pub load: f64,
    pub idle_for: Duration,
}

impl WeightDemand {
    pub fn is_busy(&self) -> bool {
        self.load > 0.0
    }

    pub fn is_short(&self) -> bool {
        self.current < self.wanted
    }
}

struct Division<'a> {
    models: &'a [WeightDemand],
    shares: Vec<u64>,
    room: u64,
}

impl Division<'_> {
    /// Raises one share towards `target`, as far as there is room and the model can use it.
    fn raise(&mut self, index: usize, target: u64) {
        let target = target.min(self.models[index].wanted);
        let more = target.saturating_sub(self.shares[index]).min(self.room);
        self.shares[index] += more;
        self.room -= more;
    }

    /// Raises every share, starting with the model that was used most recently.
    fn raise_all(&mut self, target: fn(&WeightDemand) -> u64) {
        let mut order: Vec<_> = (0..self.models.len()).collect();
        order.sort_by_key(|index| self.models[*index].idle_for);
        for index in order {
            self.raise(index, target(&self.models[index]));
        }
    }

    fn raise_busy_by_load(&mut self) {
        let mut busy: Vec<_> = self
            .models
            .iter()
            .enumerate()
            .filter(|(_, model)| model.is_busy())
            .collect();
        // Those that need the least for their load go first, so that what they leave reaches the
        // others.
        let need = |model: &WeightDemand| (model.wanted - model.floor) as f64 / model.load;
        busy.sort_by(|(_, a), (_, b)| need(a).total_cmp(&need(b)));
        for (rank, &(index, model)) in busy.iter().enumerate() {
            let remaining_load: f64 = busy[rank..].iter().map(|(_, model)| model.load).sum();
            let more = self.room as f64 * (model.load / remaining_load);
            self.raise(index, self.shares[index] + more as u64);
        }
    }
}

/// Returns each model's share of `room`.
///
/// Guarantees come first, and busy models share the rest by load. With what they leave, idle models
/// keep what they have, and then grow.
pub fn divide(room: u64, models: &[WeightDemand]) -> Vec<u64> {
    let mut division = Division {
        models,
        shares: vec![0; models.len()],
        room,
    };
    division.raise_all(|model| model.minimum);
    division.raise_all(|model| model.floor);
    division.raise_busy_by_load();
    division.raise_all(|model| model.current);
    division.raise_all(|model| model.wanted);
    division.shares
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn model(wanted: u64, load: f64, idle_seconds: u64) -> WeightDemand {
        WeightDemand {
            minimum: 10,
            floor: 10,
            wanted,
            current: wanted,
            load,
            idle_for: Duration::from_secs(idle_seconds),
        }
    }

    #[test]
    fn the_longest_idle_lose_first_and_the_busy_share_by_demand() {
        assert_eq!(
            divide(
                160,
                &[model(100, 0.0, 9), model(100, 1.0, 0), model(100, 0.0, 1)]
            ),
            [10, 100, 50]
        );
        assert_eq!(
            divide(100, &[model(100, 3.0, 0), model(100, 1.0, 0)]),
            [70, 30]
        );
        assert_eq!(
            divide(100, &[model(100, 1.0, 0), model(20, 9.0, 0)]),
            [80, 20]
        );
    }

    fn any_model() -> impl Strategy<Value = WeightDemand> {
        (1..50u64, 0..50u64, 0..200u64, 0..300u64, 0..3u8, 0..9u64).prop_map(
            |(minimum, kept, more, current, load, idle)| WeightDemand {
                minimum,
                floor: minimum + kept,
                current,
                ..model(minimum + kept + more, load.into(), idle)
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_room_is_used_and_never_exceeded_and_guarantees_hold(
            room in 0..1000u64,
            models in prop::collection::vec(any_model(), 0..6),
        ) {
            let shares = divide(room, &models);
            let total = |part: fn(&WeightDemand) -> u64| models.iter().map(part).sum::<u64>();
            prop_assert_eq!(shares.iter().sum::<u64>(), room.min(total(|model| model.wanted)));
            let pairs = || models.iter().zip(shares.iter().copied());
            let busy_is_short =
                pairs().any(|(model, share)| model.is_busy() && share < model.wanted);
            for (model, share) in pairs() {
                prop_assert!(share <= model.wanted);
                prop_assert!(share >= model.minimum || room < total(|model| model.minimum));
                prop_assert!(share >= model.floor || room < total(|model| model.floor));
                prop_assert!(!(busy_is_short && model.load == 0.0 && share > model.floor));
            }
            let again: Vec<_> = pairs()
                .map(|(model, current)| WeightDemand { current, ..*model })
                .collect();
            prop_assert_eq!(divide(room, &again), shares);
        }
    }
}

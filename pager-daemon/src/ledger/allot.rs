//! How the room for weights is divided between models.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Tenant {
    /// Without this much it cannot run.
    pub least: u64,
    /// What its terms guarantee; at least `least`.
    pub floor: u64,
    /// All that it could use; at least `floor`.
    pub want: u64,
    pub has: u64,
    /// Its weight among the busy. Zero if it is idle.
    pub demand: f64,
    pub idle_for: Duration,
}

/// Guarantees come first, and the busy share the rest by demand. Of what they leave, the idle keep what they
/// have and then grow, the most recently used first.
pub fn allot(mut room: u64, tenants: &[Tenant]) -> Vec<u64> {
    let mut shares = vec![0; tenants.len()];
    let mut raise = |index: usize, target: &dyn Fn(u64, u64) -> u64| {
        let more = target(shares[index], room)
            .min(tenants[index].want)
            .saturating_sub(shares[index])
            .min(room);
        shares[index] = shares[index] + more;
        room = room - more;
    };
    let mut by_recency: Vec<_> = tenants.iter().enumerate().collect();
    by_recency.sort_by_key(|(_, tenant)| tenant.idle_for);
    by_recency
        .iter()
        .for_each(|(index, tenant)| raise(*index, &|_, _| tenant.least));
    by_recency
        .iter()
        .for_each(|(index, tenant)| raise(*index, &|_, _| tenant.floor));

    // Those that are soonest satisfied go first, so that what they leave reaches the others.
    let mut busy: Vec<_> = tenants
        .iter()
        .enumerate()
        .filter(|(_, tenant)| tenant.demand > 0.0)
        .collect();
    let thirst = |tenant: &Tenant| (tenant.want - tenant.floor) as f64 / tenant.demand;
    busy.sort_by(|a, b| thirst(a.1).total_cmp(&thirst(b.1)));
    for (rank, (index, tenant)) in busy.iter().enumerate() {
        let part = tenant.demand
            / busy[rank..]
                .iter()
                .map(|(_, tenant)| tenant.demand)
                .sum::<f64>();
        raise(*index, &|share, room| share + (room as f64 * part) as u64);
    }
    by_recency
        .iter()
        .for_each(|(index, tenant)| raise(*index, &|_, _| tenant.has));
    by_recency
        .iter()
        .for_each(|(index, tenant)| raise(*index, &|_, _| tenant.want));
    shares
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn tenant(want: u64, demand: f64, idle_seconds: u64) -> Tenant {
        Tenant {
            least: 10,
            floor: 10,
            want,
            has: want,
            demand,
            idle_for: Duration::from_secs(idle_seconds),
        }
    }

    #[test]
    fn the_longest_idle_lose_first_and_the_busy_share_by_demand() {
        assert_eq!(
            allot(
                160,
                &[
                    tenant(100, 0.0, 9),
                    tenant(100, 1.0, 0),
                    tenant(100, 0.0, 1)
                ]
            ),
            [10, 100, 50]
        );
        assert_eq!(
            allot(100, &[tenant(100, 3.0, 0), tenant(100, 1.0, 0)]),
            [70, 30]
        );
        assert_eq!(
            allot(100, &[tenant(100, 1.0, 0), tenant(20, 9.0, 0)]),
            [80, 20]
        );
    }

    fn any_tenant() -> impl Strategy<Value = Tenant> {
        (1..50u64, 0..50u64, 0..200u64, 0..300u64, 0..3u8, 0..9u64).prop_map(
            |(least, kept, more, has, demand, idle)| Tenant {
                least,
                floor: least + kept,
                has,
                ..tenant(least + kept + more, demand.into(), idle)
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_room_is_used_and_never_exceeded_and_guarantees_hold(
            room in 0..1000u64,
            tenants in prop::collection::vec(any_tenant(), 0..6),
        ) {
            let shares = allot(room, &tenants);
            let total = |part: fn(&Tenant) -> u64| tenants.iter().map(part).sum::<u64>();
            prop_assert_eq!(shares.iter().sum::<u64>(), room.min(total(|tenant| tenant.want)));
            let pairs = || tenants.iter().zip(shares.iter().copied());
            let busy_is_short = pairs().any(|(tenant, share)| tenant.demand > 0.0 && share < tenant.want);
            for (tenant, share) in pairs() {
                prop_assert!(share <= tenant.want);
                prop_assert!(share >= tenant.least || room < total(|tenant| tenant.least));
                prop_assert!(share >= tenant.floor || room < total(|tenant| tenant.floor));
                prop_assert!(!(busy_is_short && tenant.demand == 0.0 && share > tenant.floor));
            }
            let settled: Vec<_> = pairs().map(|(tenant, has)| Tenant { has, ..*tenant }).collect();
            prop_assert_eq!(allot(room, &settled), shares);
        }
    }
}
